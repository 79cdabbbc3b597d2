function(plait_test_program name source)
  add_executable(${name} ${source})
  plait_configure(${name})
  target_link_libraries(${name} PRIVATE ${ARGN})
  if(PLAIT_SANITIZE) # the library needs the C++ half of the sanitizers' runtime
    set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX)
  endif()
endfunction()

# All of the library but one part's objects, for tests that build that part in another way.
function(plait_add_all_but target left_out)
  get_target_property(levels plait PLAIT_LEVELS)
  get_target_property(parts plait PLAIT_PARTS)
  list(APPEND parts cuda ${levels})
  list(REMOVE_ITEM parts ${left_out})
  foreach(part ${parts})
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:plait_${part}>)
  endforeach()
endfunction()

# With every symbol in reach.
add_library(plait_without_cuda STATIC ${PROJECT_SOURCE_DIR}/src/library/cuda/absent.cpp
                                      ${PROJECT_SOURCE_DIR}/src/tools/common/device.cpp)
plait_configure(plait_without_cuda)
plait_add_all_but(plait_without_cuda cuda)
target_link_libraries(plait_without_cuda PUBLIC Threads::Threads)

plait_test_program(run_checks run_checks.cpp plait_check plait_devices plait::plait)
get_target_property(levels plait PLAIT_LEVELS)
list(REMOVE_ITEM levels avx512_vbmi) # it is part of avx512
foreach(level ${levels})
  add_test(NAME checks_${level} COMMAND run_checks ${level})
  set_tests_properties(checks_${level} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()

# Emulated CPUs that lack the higher levels fault if any of their code has leaked into a lower one.
if("avx2" IN_LIST levels AND NOT PLAIT_SANITIZE)
  find_program(QEMU_X86_64 qemu-x86_64)
  if(QEMU_X86_64)
    add_test(NAME checks_without_avx
             COMMAND ${QEMU_X86_64} -cpu qemu64 $<TARGET_FILE:run_checks> portable)
    add_test(NAME checks_without_avx512
             COMMAND ${QEMU_X86_64} -cpu Haswell $<TARGET_FILE:run_checks> avx2)
  else()
    message(STATUS "The tests on emulated older CPUs are skipped: there is no qemu-x86_64")
  endif()
endif()

plait_test_program(c_interface c_interface.c plait::plait)
plait_test_program(struct_sizes struct_sizes.c plait::plait)
plait_test_program(level_choice level_choice.cpp Threads::Threads)
plait_test_program(ascend_runtime ascend_runtime.cpp plait::acl)
plait_test_program(ascend_program ascend_program.cpp plait::acl)
plait_test_program(core core.cpp plait_core Threads::Threads)
plait_test_program(collectives collectives.cpp plait::plait Threads::Threads)
plait_test_program(runtime runtime.cpp plait::plait Threads::Threads)
plait_test_program(tuning tuning.cpp plait_without_cuda)
foreach(name c_interface struct_sizes level_choice ascend_runtime core collectives runtime tuning)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

foreach(name arguments layouts process)
  plait_test_program(abuse_${name} abuse/${name}.cpp plait::plait Threads::Threads)
endforeach()
# Linked statically, so that its `operator new` is the library's too.
plait_test_program(abuse_memory abuse/memory.cpp plait_without_cuda)
# An emulator is slow, and like a sanitizer it cannot fork a process that has threads.
if(CMAKE_CROSSCOMPILING OR PLAIT_SANITIZE)
  set(cases 25)
  set(calls 1000)
  set(forking --no-fork)
endif()
if(CMAKE_CROSSCOMPILING)
  target_compile_definitions(abuse_layouts PRIVATE PLAIT_IS_EMULATED)
endif()
foreach(level ${levels})
  add_test(NAME abuse_layouts_${level} COMMAND abuse_layouts ${level} ${cases})
  set_tests_properties(abuse_layouts_${level} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
add_test(NAME abuse_arguments COMMAND abuse_arguments ${calls})
add_test(NAME abuse_memory COMMAND abuse_memory)
add_test(NAME abuse_process COMMAND abuse_process ${forking})

plait_test_program(example_in_c ${PROJECT_SOURCE_DIR}/examples/sublayer.c plait::plait)
add_test(NAME example_in_c COMMAND example_in_c)

get_directory_property(tests TESTS)
set_tests_properties(${tests} PROPERTIES TIMEOUT 300 ENVIRONMENT PLAIT_TUNING=/dev/null)
if(CMAKE_CROSSCOMPILING OR PLAIT_SANITIZE)
  return()
endif()

# The kernels of AVX-512 and AMX, on a software model of their instructions.
plait_test_program(wide_levels model/wide_levels.cpp plait_check plait_without_cuda)
set(defines_avx512 MODEL_ATTENTION)
set(defines_dot MODEL_PAIRS)
set(defines_amx MODEL_PAIRS MODEL_TILES)
foreach(level avx512 dot amx)
  add_library(model_${level} OBJECT model/kernels.cpp)
  plait_configure(model_${level})
  target_compile_definitions(
    model_${level} PRIVATE PLAIT_SANITIZE PLAIT_ISA=model_${level} ${defines_${level}}
                           PLAIT_ISA_HEADER="${CMAKE_CURRENT_SOURCE_DIR}/model/vectors.h")
  target_compile_options(model_${level} PRIVATE -O1 -fno-strict-aliasing -Wno-psabi)
  target_sources(wide_levels PRIVATE $<TARGET_OBJECTS:model_${level}>)
  add_test(NAME model_of_${level} COMMAND wide_levels ${level})
  set_tests_properties(model_of_${level} PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT
                                                    PLAIT_TUNING=/dev/null)
endforeach()
if(TARGET plait_avx2)
  add_test(NAME subnormal_unit COMMAND wide_levels subnormal)
  set_tests_properties(subnormal_unit PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT
                                                 PLAIT_TUNING=/dev/null)
endif()

plait_test_program(rendezvous rendezvous.cpp plait_without_cuda)
add_test(NAME rendezvous COMMAND rendezvous)

# The whole library under ThreadSanitizer, on the portable kernels. A part left as it is could lend
# the others its copy of an inline function, whose atomics the sanitizer would not see.
set(sources library/cpu/kernels/table.cpp library/cpu/kernels/products.cpp library/cuda/absent.cpp
            tools/common/device.cpp)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/src/)
get_target_property(parts plait PLAIT_PARTS)
foreach(part ${parts})
  get_target_property(more plait_${part} SOURCES)
  list(APPEND sources ${more})
endforeach()
add_library(plait_tsan STATIC ${sources})
plait_configure(plait_tsan)
plait_add_all_but(plait_tsan "${parts};cuda;portable")
target_compile_definitions(plait_tsan PRIVATE PLAIT_SANITIZE PLAIT_ISA=portable
                                              PLAIT_ISA_HEADER="cpu/simd/portable.h")
target_compile_options(plait_tsan PUBLIC -fsanitize=thread -g1 -O0 -fno-strict-aliasing)
target_link_options(plait_tsan PUBLIC -fsanitize=thread)
plait_test_program(collectives_tsan collectives.cpp plait_tsan Threads::Threads)
plait_test_program(process_tsan abuse/process.cpp plait_tsan Threads::Threads)
plait_test_program(runtime_tsan runtime.cpp plait_tsan Threads::Threads)
plait_test_program(lanes_tsan lanes.cpp plait_tsan Threads::Threads)
set_target_properties(plait_tsan collectives_tsan process_tsan runtime_tsan
                      PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
foreach(name collectives_tsan process_tsan runtime_tsan lanes_tsan)
  # Older sanitizers cannot cope with the address randomisation of newer kernels.
  add_test(NAME ${name} COMMAND setarch -R $<TARGET_FILE:${name}> --no-fork)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "PLAIT_NUM_THREADS=2;PLAIT_ISA=portable")
endforeach()

find_package(nlohmann_json QUIET)
if(nlohmann_json_FOUND)
  plait_test_program(example_generate ${PROJECT_SOURCE_DIR}/examples/generate.cpp plait::plait)
endif()

find_package(MPI COMPONENTS C)
if(MPI_FOUND)
  plait_test_program(example_with_mpi ${PROJECT_SOURCE_DIR}/examples/all_reduce_mpi.c plait::plait
                     MPI::MPI_C)
endif()
