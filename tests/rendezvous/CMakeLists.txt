add_unit_tests(rendezvous_tests
  SOURCES coordinator_test.cc overload_test.cc parsers_test.cc session_test.cc verdict_test.cc
          simulation/simulation_test.cc simulation/world.cc
  LIBRARIES pplaunch_rendezvous)
target_compile_definitions(rendezvous_tests PRIVATE HOSTLISTS="${CMAKE_CURRENT_SOURCE_DIR}/hostlists.tsv")
# It takes millions of steps.
set_source_files_properties(simulation/world.cc PROPERTIES COMPILE_OPTIONS -O1)
