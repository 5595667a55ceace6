# The worker also builds alone: cmake -S worker -B DIR -DPPLAUNCH_PYTHON=...
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.22)
  project(pplaunch-worker LANGUAGES CXX)
  include(../cmake/Options.cmake)
  include_directories(..)
endif()

include(../cmake/LibTorch.cmake)
include(../cmake/Cuda.cmake)
include(../cmake/Embed.cmake)
find_package(nlohmann_json 3.10 REQUIRED)
# LibTorch has its own copy of the JSON library, and must not bind to this one.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Free of LibTorch, so quick to compile and to test.
add_library(worker_core STATIC
  base/cgroup.cc
  base/environment.cc
  base/file.cc
  base/pages.cc
  base/pool.cc
  base/shape.cc
  base/text.cc
  data/atomic_file.cc
  data/outputs.cc
  data/safetensors.cc
  data/safetensors_writer.cc
  generate/batcher.cc
  generate/decoder.cc
  generate/prompts.cc
  generate/sampling.cc
  generate/tokenizer.cc
  generate/transcript.cc
  generate/turn.cc
  gpu/gpu.cc
  gpu/placement.cc
  graph/batching.cc
  graph/cost.cc
  graph/cuts.cc
  graph/memory.cc
  graph/plan_table.cc
  graph/planner.cc
  graph/row_split.cc
  model/export/expression.cc
  model/export/number.cc
  model/export/schema.cc
  model/export/symbolic_shapes.cc
  model/manifest.cc
  model/packed_matrix.cc
  net/message.cc
  net/ring.cc
  net/socket.cc
  run/failure.cc
  run/options.cc
  run/progress.cc
  schedule/schedule.cc
  schedule/trace.cc
  train/batches.cc
  train/checkpoint.cc
  train/checkpoint_dir.cc
  train/control.cc
  train/leader.cc
  train/signals.cc
  train/step_log.cc
  train/ties.cc)
target_link_libraries(worker_core PUBLIC nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
set_property(SOURCE gpu/gpu.cc PROPERTY COMPILE_DEFINITIONS PPLAUNCH_WITHOUT_CUDA="${without_cuda}")
embed_text(generate/tokenizer.cc tokenizer.inc ${CMAKE_CURRENT_SOURCE_DIR}/generate/tokenizer.py)

add_library(worker STATIC
  base/allocator.cc
  base/tensor.cc
  data/inputs.cc
  generate/decoder_stage.cc
  generate/generation.cc
  generate/layout.cc
  model/archive.cc
  model/export/call.cc
  model/export/flatten.cc
  model/export/load.cc
  model/fixed_matrix.cc
  model/fixed_weights.cc
  model/model.cc
  model/operators.cc
  model/pickle.cc
  model/script/inline.cc
  model/script/load.cc
  model/script/lower.cc
  model/script/probe.cc
  model/stage.cc
  net/connect.cc
  net/store.cc
  run/codec.cc
  run/device.cc
  run/executor.cc
  run/inference.cc
  run/inference_stage.cc
  run/phases.cc
  run/planning.cc
  run/rank.cc
  train/passes.cc
  train/trainable.cc
  train/training.cc
  train/variables.cc
  train/weight_files.cc)
target_link_libraries(worker PUBLIC worker_core libtorch)
# The time goes into LibTorch's kernels, not these files, and -O2 would add a third to the build.
target_compile_options(worker PRIVATE -O1)
target_precompile_headers(worker PRIVATE
  <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h> <ATen/core/ivalue.h> <algorithm>)

add_executable(pplaunch-worker main.cc)
target_link_libraries(pplaunch-worker PRIVATE worker)

# The worker loads it from its own folder, and only to use a GPU.
if(NOT without_cuda)
  add_library(pplaunch-cuda SHARED
    gpu/cuda/communicator.cc
    gpu/cuda/cuda_gpu.cc
    gpu/cuda/lane.cc
    gpu/cuda/nccl.cc
    gpu/cuda/pinned.cc)
  target_link_libraries(pplaunch-cuda PRIVATE worker_core PUBLIC libtorch_cuda)
  target_link_options(pplaunch-cuda PRIVATE LINKER:--no-undefined)
  set_target_properties(pplaunch-cuda PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}
    CXX_VISIBILITY_PRESET default)
  set_property(TARGET pplaunch-worker PROPERTY BUILD_RPATH $ORIGIN)
  add_dependencies(pplaunch-worker pplaunch-cuda)
else()
  file(REMOVE ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/libpplaunch-cuda.so)
endif()
