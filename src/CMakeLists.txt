function(plait_shared_library target)
  add_library(${target} SHARED ${ARGN})
  plait_configure(${target})
  set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
  # Structs may change in any release, so the loader must not give an old program a new library.
  set(soversion ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  set_target_properties(${target} PROPERTIES SOVERSION ${soversion} LINK_DEPENDS ${exports})
  target_link_options(${target} PRIVATE LINKER:--version-script=${exports}
                                        ${plait_package_link_options})
endfunction()

# Every source file in the given folders, as objects, so that tests can also link them statically.
function(plait_objects target)
  list(TRANSFORM ARGN APPEND /*.cpp)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_library(${target} OBJECT ${sources})
  plait_configure(${target})
endfunction()

plait_objects(plait_core library/core)
plait_objects(plait_cpu library/cpu)
plait_objects(plait_comm library/comm library/tuning)
plait_objects(plait_ops library/ops)
plait_objects(plait_runtime library/runtime library/runtime/loading library/runtime/layers
              library/runtime/families library/runtime/engine)
plait_objects(plait_tools tools/link tools/search tools/simulation)

set(parts core cpu comm ops runtime tools)
list(TRANSFORM parts REPLACE ".+" "$<TARGET_OBJECTS:plait_\\0>" OUTPUT_VARIABLE objects)
plait_shared_library(plait ${objects})
set_property(TARGET plait PROPERTY PLAIT_PARTS ${parts})
add_library(plait::plait ALIAS plait)
target_link_libraries(plait PRIVATE Threads::Threads)
# For plait.hpp. A user's folder that has no C++ compiler must not be asked for it.
target_compile_features(plait INTERFACE $<$<BOOL:$<CXX_COMPILER_ID>>:cxx_std_20>)
target_include_directories(plait INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# The pool's threads run this library's code until the process ends.
target_link_options(plait PRIVATE LINKER:-z,nodelete)

# The same kernels, compiled for one more instruction-set level. They are optimised even in a
# debug build: an inline function left out of line could be shared with, and so leak into, a lower
# level. They take turns with one workspace, each as its own type.
function(plait_level level sources header)
  set(optimise $<IF:$<BOOL:${PLAIT_SANITIZE}>,-O0,-O3>)
  list(TRANSFORM sources PREPEND library/cpu/kernels/)
  add_library(plait_${level} OBJECT ${sources})
  plait_configure(plait_${level})
  set_target_properties(plait_${level} PROPERTIES UNITY_BUILD OFF)
  target_compile_definitions(plait_${level} PRIVATE PLAIT_ISA=${level}
                                                    PLAIT_ISA_HEADER="cpu/simd/${header}")
  target_compile_options(plait_${level} PRIVATE ${optimise} -fno-strict-aliasing ${ARGN})
  target_sources(plait PRIVATE $<TARGET_OBJECTS:plait_${level}>)
  set_property(TARGET plait APPEND PROPERTY PLAIT_LEVELS ${level})
endfunction()

set(all_kernels table.cpp products.cpp)
plait_level(portable "${all_kernels}" portable.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12 warns of the deliberately undefined vectors inside its own AVX-512 intrinsics.
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl
             $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  # GCC would copy structures of vectors in 16-byte pieces, which a wider load must then wait for.
  set(gcc_12 $<AND:$<CXX_COMPILER_ID:GNU>,$<VERSION_GREATER_EQUAL:$<CXX_COMPILER_VERSION>,12>>)
  list(APPEND avx512 $<${gcc_12}:-mmove-max=512 -mstore-max=512>)
  plait_level(avx2 "${all_kernels}" avx2.h ${avx2} $<${gcc_12}:-mmove-max=256 -mstore-max=256>)
  if(PLAIT_AVX512)
    plait_level(avx512 "${all_kernels}" avx512.h ${avx512})
    plait_level(avx512_vbmi products.cpp avx512.h ${avx512} -mavx512vbmi)
    plait_level(avx512_bf16 products.cpp avx512.h ${avx512} -mavx512vbmi -mavx512bf16)
    target_compile_definitions(plait_cpu PRIVATE PLAIT_AVX512)
  endif()
  if(PLAIT_AVX512 AND PLAIT_AMX)
    set(amx ${avx512} -mavx512bf16 -mavx512vbmi -mamx-tile -mamx-bf16)
    plait_level(amx products.cpp amx.h ${amx})
    target_compile_definitions(plait_cpu PRIVATE PLAIT_AMX)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  plait_level(neon "${all_kernels}" neon.h)
endif()

add_library(plait_devices STATIC tools/common/device.cpp)
plait_configure(plait_devices)
target_link_libraries(plait PRIVATE plait_devices)

add_subdirectory(library/cuda)

file(GLOB sources CONFIGURE_DEPENDS tools/acl/*.cpp)
plait_shared_library(plait_acl ${sources})
add_library(plait::acl ALIAS plait_acl)
set_target_properties(plait_acl PROPERTIES EXPORT_NAME acl INSTALL_RPATH "$ORIGIN")
target_link_libraries(plait_acl PRIVATE plait_devices PUBLIC plait)
target_include_directories(
  plait_acl PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include/plait/ascend>
                   $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/plait/ascend>)

file(GLOB sources CONFIGURE_DEPENDS tools/check/*.cpp)
add_library(plait_check STATIC EXCLUDE_FROM_ALL ${sources})
plait_configure(plait_check)
