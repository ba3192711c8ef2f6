cmake_minimum_required(VERSION 3.18)
project(parity_example LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# It is found if torch-parity's environment is on PATH. Otherwise, pass -Dtorch_parity_DIR=$(parity --cmake-dir).
find_package(torch_parity REQUIRED)

foreach(program export_fixtures attention_adapter subject tiled_subject)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE torch_parity::header)
endforeach()

enable_testing()

# On a machine without Python, -DGENERATED=DIR names cases that `parity generate` has written on another.
if(GENERATED)
  parity_discover_tests(subject GENERATED ${GENERATED})
  return()
endif()

parity_discover_tests(export_fixtures)

add_test(NAME sweep_attention COMMAND ${PARITY} sweep --seed 1 -- $<TARGET_FILE:attention_adapter>)
add_test(NAME sweep_decoder
         COMMAND ${PARITY} sweep --seed 1 --kind decoder_layer --vary is_causal --vary norm_first --vary activation
                 --vary attn_mask --vary key_padding_mask -- $<TARGET_FILE:subject>)
add_test(NAME sweep_kernel
         COMMAND ${PARITY} sweep --seed 1 --kind attention --vary is_causal --vary causal_align --vary num_kv_heads
                 --vary key_lengths --vary softcap --vary lse -- $<TARGET_FILE:tiled_subject>)
