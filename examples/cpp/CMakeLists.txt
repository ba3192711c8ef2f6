cmake_minimum_required(VERSION 3.18)
project(parity_example LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# `parity` is taken from PATH, or from -DPARITY=/path/to/parity.
find_program(PARITY parity REQUIRED)
execute_process(COMMAND ${PARITY} --include-dir OUTPUT_VARIABLE PARITY_INCLUDE_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)

foreach(program export_fixtures attention_adapter subject tiled_subject)
  add_executable(${program} ${program}.cpp)
  target_include_directories(${program} PRIVATE ${PARITY_INCLUDE_DIR})
endforeach()

enable_testing()
set(CASES ${CMAKE_CURRENT_BINARY_DIR}/fixtures)

# Cleaning first means that a check never judges what an earlier build exported.
add_test(NAME clean COMMAND ${CMAKE_COMMAND} -E rm -rf ${CASES})
add_test(NAME export COMMAND export_fixtures ${CASES})
add_test(NAME check COMMAND ${PARITY} check ${CASES})
set_tests_properties(clean PROPERTIES FIXTURES_SETUP cleaned)
set_tests_properties(export PROPERTIES FIXTURES_REQUIRED cleaned FIXTURES_SETUP exported)
set_tests_properties(check PROPERTIES FIXTURES_REQUIRED exported)

add_test(NAME sweep_attention COMMAND ${PARITY} sweep --seed 1 -- $<TARGET_FILE:attention_adapter>)
add_test(NAME sweep_decoder
         COMMAND ${PARITY} sweep --seed 1 --kind decoder_layer --vary is_causal --vary norm_first --vary activation
                 --vary attn_mask --vary key_padding_mask -- $<TARGET_FILE:subject>)
add_test(NAME sweep_kernel
         COMMAND ${PARITY} sweep --seed 1 --kind attention --vary is_causal --vary causal_align --vary num_kv_heads
                 --vary key_lengths --vary softcap --vary lse -- $<TARGET_FILE:tiled_subject>)
