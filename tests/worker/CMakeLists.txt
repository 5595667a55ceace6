add_unit_tests(worker_tests
  SOURCES
    batching_test.cc
    cuts_test.cc
    environment_test.cc
    expression_test.cc
    generation_test.cc
    memory_test.cc
    placement_test.cc
    planner_test.cc
    schedule_test.cc
    socket_test.cc
    tensor_files_test.cc
    ties_test.cc
  LIBRARIES worker_core)

add_unit_tests(transport_tests SOURCES gpu_buffers.cc transport_test.cc LIBRARIES worker)
if(TARGET pplaunch-cuda)
  target_sources(transport_tests PRIVATE communicator_test.cc)
  target_link_libraries(transport_tests PRIVATE pplaunch-cuda)
  add_subdirectory(simulated_gpu)
  add_test(NAME transport_tests_on_simulated_gpus COMMAND transport_tests)
  set_tests_properties(transport_tests_on_simulated_gpus PROPERTIES
    ENVIRONMENT "LD_PRELOAD=$<TARGET_FILE:simulated_runtime>:$<TARGET_FILE:simulated_operators>;CUDA_VISIBLE_DEVICES=0,1"
    FAIL_REGULAR_EXPRESSION "too few GPUs")
endif()

add_executable(every-cut every_cut.cc)
target_link_libraries(every-cut PRIVATE worker)

add_library(no_tmpfile MODULE no_tmpfile.cc)
set_target_properties(no_tmpfile PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
