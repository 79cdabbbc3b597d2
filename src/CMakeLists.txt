function(plait_shared_library target)
  add_library(${target} SHARED ${ARGN})
  plait_configure(${target})
  set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
  set_target_properties(${target} PROPERTIES SOVERSION 0 LINK_DEPENDS ${exports})
  target_link_options(${target} PRIVATE LINKER:--version-script=${exports}
                                        ${plait_package_link_options})
endfunction()

add_library(plait_core OBJECT core/cores.cpp core/memory.cpp core/overlap.cpp core/pool.cpp
                              core/view.cpp)
plait_configure(plait_core)

# The whole library as objects, so that tests can also link it statically.
add_library(
  plait_objects OBJECT
  cpu/dispatch.cpp
  cpu/limits.cpp
  cpu/matmul.cpp
  cpu/mhc.cpp
  cpu/mhc_backward.cpp
  cpu/param_grads.cpp
  cpu/staging.cpp
  cpu/weights.cpp
  ops/arguments.cpp
  ops/collectives.cpp
  ops/group.cpp
  ops/guard.cpp
  ops/link.cpp
  ops/machine.cpp
  ops/matmul.cpp
  ops/mhc.cpp
  ops/mhc_arguments.cpp
  ops/mhc_backward.cpp
  ops/prepare.cpp
  ops/static_mhc.cpp
  ops/tune.cpp
  ops/variant.cpp
  tune/file.cpp
  tune/format.cpp
  tune/key.cpp
  tune/knobs.cpp
  tune/race.cpp
  tune/search.cpp
  tune/space.cpp
  tune/table.cpp
  tune/workload.cpp)
plait_configure(plait_objects)

add_library(
  plait_comm OBJECT
  comm/channel.cpp
  comm/collectives.cpp
  comm/gather.cpp
  comm/group.cpp
  comm/host.cpp
  comm/matrix.cpp
  comm/reduce.cpp
  comm/rendezvous.cpp
  comm/waiter.cpp
  link/cpu.cpp
  link/gpu.cpp
  link/link.cpp
  link/messages.cpp)
plait_configure(plait_comm)

plait_shared_library(plait $<TARGET_OBJECTS:plait_core> $<TARGET_OBJECTS:plait_comm>
                     $<TARGET_OBJECTS:plait_objects>)
add_library(plait::plait ALIAS plait)
target_link_libraries(plait PRIVATE Threads::Threads)
target_compile_features(plait INTERFACE cxx_std_20) # for plait.hpp
target_include_directories(plait INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# The pool's threads run this library's code until the process ends.
target_link_options(plait PRIVATE LINKER:-z,nodelete)

# The same kernels, compiled for one more instruction-set level. They are optimised even in a
# debug build: an inline function left out of line could be shared with, and so leak into, a lower
# level. They take turns with one scratch buffer, each as its own type.
function(plait_level level source header)
  set(optimise $<IF:$<BOOL:${PLAIT_SANITIZE}>,-O0,-O3>)
  add_library(plait_${level} OBJECT cpu/kernels/${source})
  plait_configure(plait_${level})
  target_compile_definitions(plait_${level} PRIVATE PLAIT_ISA=${level}
                                                    PLAIT_ISA_HEADER="cpu/simd/${header}")
  target_compile_options(plait_${level} PRIVATE ${optimise} -fno-strict-aliasing ${ARGN})
  target_sources(plait PRIVATE $<TARGET_OBJECTS:plait_${level}>)
  set_property(TARGET plait APPEND PROPERTY PLAIT_LEVELS ${level})
endfunction()

plait_level(portable table.cpp portable.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 warns of the deliberately undefined vectors inside its own AVX-512 intrinsics.
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl
             $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  plait_level(avx2 table.cpp avx2.h ${avx2})
  if(PLAIT_AVX512)
    plait_level(avx512 table.cpp avx512.h ${avx512})
    plait_level(avx512_bf16 bf16_matmul.cpp avx512.h ${avx512} -mavx512bf16)
    target_compile_definitions(plait_objects PRIVATE PLAIT_AVX512)
  endif()
  if(PLAIT_AVX512 AND PLAIT_AMX)
    plait_level(amx bf16_matmul.cpp amx.h ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
    target_compile_definitions(plait_objects PRIVATE PLAIT_AMX)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  plait_level(neon table.cpp neon.h)
endif()

add_library(plait_devices STATIC devices/device.cpp)
plait_configure(plait_devices)
target_link_libraries(plait PRIVATE plait_devices)

add_subdirectory(cuda)

plait_shared_library(plait_acl acl/kernels.cpp acl/memory.cpp acl/runtime.cpp acl/state.cpp)
add_library(plait::acl ALIAS plait_acl)
set_target_properties(plait_acl PROPERTIES EXPORT_NAME acl INSTALL_RPATH "$ORIGIN")
target_link_libraries(plait_acl PRIVATE plait_devices PUBLIC plait)
target_include_directories(
  plait_acl PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include/plait/ascend>
                   $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/plait/ascend>)

add_library(
  plait_check STATIC EXCLUDE_FROM_ALL
  check/array.cpp
  check/check.cpp
  check/dynamic_mhc.cpp
  check/gradients.cpp
  check/matmul.cpp
  check/report.cpp
  check/rounding.cpp
  check/same_bits.cpp
  check/static_mhc.cpp
  reference/matmul.cpp
  reference/mhc.cpp)
plait_configure(plait_check)
