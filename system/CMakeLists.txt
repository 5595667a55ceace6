find_package(spdlog REQUIRED)

add_library(pplaunch_system STATIC
  cpus.cc fd.cc log.cc poller.cc signals.cc sockets.cc text.cc whole_file.cc)
target_link_libraries(pplaunch_system PRIVATE spdlog::spdlog_header_only Threads::Threads)
# Distributions build spdlog against a shared fmt, which the launcher must not need at run time.
target_compile_definitions(pplaunch_system PRIVATE FMT_HEADER_ONLY)
