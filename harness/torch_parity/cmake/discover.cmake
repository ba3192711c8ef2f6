# ctest includes this when it starts, with the variables that parity_discover_tests has written down.

# A case's test prints its verdict on the first line. Any other output, such as that of a missing file, fails it.
set(by_verdict PASS_REGULAR_EXPRESSION "^ok\r?\n" SKIP_REGULAR_EXPRESSION "^skipped\r?\n" LABELS parity)

# One test that fails, in place of the cases' own.
macro(parity_fail problem)
  file(WRITE "${work}/problem.txt" "fail\n${problem}")
  add_test("${prefix}cases" "${cmake}" -E cat "${work}/problem.txt")
  set_tests_properties("${prefix}cases" PROPERTIES ${by_verdict})
endmacro()

if(mode STREQUAL "generated")
  file(GLOB_RECURSE files RELATIVE "${cases}" "${cases}/expected.*.sigma.npy")
  list(TRANSFORM files REPLACE "/?expected[^/]*$" "/")
  list(REMOVE_DUPLICATES files)
  if(NOT files)
    parity_fail("There is no generated case in ${cases}. Run `parity generate`.")
  endif()
  foreach(folder IN LISTS files)
    string(REGEX REPLACE "/$" "" name "${folder}")
    add_test("${prefix}${name}" "${cmake}" "-DPROGRAM=${program}" "-DCASE=${cases}/${name}"
             -P "${CMAKE_CURRENT_LIST_DIR}/run_generated.cmake")
    set_tests_properties("${prefix}${name}" PROPERTIES ${by_verdict})
  endforeach()
  return()
endif()

# Nothing that an earlier build exported, or that an earlier run found, may be judged.
file(REMOVE_RECURSE "${work}")
file(MAKE_DIRECTORY "${work}")
execute_process(COMMAND ${program} "${cases}" WORKING_DIRECTORY "${work}"
                RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
if(NOT status STREQUAL "0")
  file(WRITE "${work}/export.txt" "${output}")
  parity_fail("The export failed (${status}). Its output is in ${work}/export.txt.")
  return()
endif()
execute_process(COMMAND "${parity}" list "${cases}" RESULT_VARIABLE status OUTPUT_VARIABLE paths ERROR_QUIET)
if(NOT status STREQUAL "0" OR paths MATCHES "[;]")
  parity_fail("`parity list` finds no case in ${cases}, or one with a semicolon in its name.")
  return()
endif()

# torch takes a second to import, so one process checks all cases, and each test only reports its own result.
add_test("${prefix}(setup)" "${parity}" check "${cases}" --results "${work}/results" ${options})
set_tests_properties("${prefix}(setup)" PROPERTIES FIXTURES_SETUP "${prefix}" LABELS parity
                     PASS_REGULAR_EXPRESSION "[0-9]+ passed, [0-9]+ failed")
string(REGEX MATCHALL "[^\n]+" paths "${paths}")
foreach(path IN LISTS paths)
  file(RELATIVE_PATH name "${cases}" "${path}")
  string(SHA1 result "${path}")
  add_test("${prefix}${name}" "${cmake}" -E cat "${work}/results/${result}")
  set_tests_properties("${prefix}${name}" PROPERTIES FIXTURES_REQUIRED "${prefix}" ${by_verdict})
endforeach()
