# find_package(torch_parity) gives the target torch_parity::header, and parity_discover_tests. Neither needs Python.
#
#   parity_discover_tests(TARGET [CASES DIR] [GENERATED DIR] [PREFIX TEXT] [OPTIONS ...])
#
# adds one CTest test for each case. The cases are found whenever ctest starts.
#
#   By default     `TARGET DIR` exports cases into an emptied folder of the build, and `parity check` judges them.
#   CASES DIR      The same, in this folder, which is never emptied.
#   GENERATED DIR  `TARGET CASE` computes one case from `parity generate`, and compares its output itself, as
#                  parity::serve does. It prints a line that starts with PASS or FAIL, or exits with 77 to skip the case.
#   OPTIONS        Further options for `parity check`.
if(CMAKE_VERSION VERSION_LESS 3.18)
  message(FATAL_ERROR "torch_parity needs CMake 3.18 or newer.")
endif()

if(NOT TARGET torch_parity::header)
  # Beside this folder in the Python package, or in the prefix that pip has installed it into.
  get_filename_component(_parity_include "${CMAKE_CURRENT_LIST_DIR}/../include" ABSOLUTE)
  if(NOT EXISTS "${_parity_include}/parity.h")
    get_filename_component(_parity_include "${CMAKE_CURRENT_LIST_DIR}/../../../include/torch_parity" ABSOLUTE)
  endif()
  add_library(torch_parity::header INTERFACE IMPORTED)
  set_target_properties(torch_parity::header PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${_parity_include}" INTERFACE_COMPILE_FEATURES cxx_std_17)
endif()
find_program(PARITY NAMES torch-parity HINTS "${CMAKE_CURRENT_LIST_DIR}/../../../bin" DOC "torch-parity's command")

function(parity_discover_tests target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "CASES;GENERATED;PREFIX" "OPTIONS")
  if(arg_UNPARSED_ARGUMENTS OR arg_KEYWORDS_MISSING_VALUES OR (arg_CASES AND arg_GENERATED))
    message(FATAL_ERROR "Write parity_discover_tests(TARGET [CASES DIR | GENERATED DIR] [PREFIX TEXT] [OPTIONS ...]).")
  endif()
  if(NOT arg_GENERATED AND NOT PARITY)
    message(FATAL_ERROR "The torch-parity command is not on PATH. Install it, or pass -DPARITY=/path/to/parity.")
  endif()
  if(NOT DEFINED arg_PREFIX)
    set(arg_PREFIX "${target}/")
  endif()
  string(MAKE_C_IDENTIFIER "parity_${arg_PREFIX}" id)
  set(work "${CMAKE_CURRENT_BINARY_DIR}/${id}")
  set(cases "${work}/cases")
  if(arg_CASES OR arg_GENERATED)
    get_filename_component(cases "${arg_CASES}${arg_GENERATED}" ABSOLUTE)
  endif()
  set(mode exported)
  if(arg_GENERATED)
    set(mode generated)
  endif()
  get_target_property(emulator ${target} CROSSCOMPILING_EMULATOR)
  if(NOT emulator)
    set(emulator "")
  else()
    string(APPEND emulator ";")
  endif()

  # The program's path is known only for each configuration.
  file(GENERATE OUTPUT "${work}-$<CONFIG>.cmake" CONTENT "
    set(program [==[${emulator}$<TARGET_FILE:${target}>]==])
    set(cmake [==[${CMAKE_COMMAND}]==])
    set(parity [==[${PARITY}]==])
    set(options [==[${arg_OPTIONS}]==])
    set(prefix [==[${arg_PREFIX}]==])
    set(work [==[${work}]==])
    set(cases [==[${cases}]==])
    set(mode ${mode})
    include([==[${CMAKE_CURRENT_FUNCTION_LIST_DIR}/discover.cmake]==])")
  set(configuration "${CMAKE_BUILD_TYPE}")
  get_property(has_several GLOBAL PROPERTY GENERATOR_IS_MULTI_CONFIG)
  if(has_several)
    set(configuration "\${CTEST_CONFIGURATION_TYPE}")
  endif()
  file(WRITE "${work}.cmake" "include(\"${work}-${configuration}.cmake\")\n")
  set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES "${work}.cmake")
endfunction()
