function(plait_test_program name source)
  add_executable(${name} ${source})
  plait_configure(${name})
  target_link_libraries(${name} PRIVATE ${ARGN})
endfunction()

plait_test_program(run_checks run_checks.cpp plait_check plait_devices plait::plait)
get_target_property(levels plait PLAIT_LEVELS)
foreach(level ${levels})
  add_test(NAME checks_${level} COMMAND run_checks ${level})
  set_tests_properties(checks_${level} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()

# Emulated CPUs that lack the higher levels fault if any of their code has leaked into a lower one.
if("avx2" IN_LIST levels)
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
plait_test_program(ascend_runtime ascend_runtime.cpp plait::acl)
plait_test_program(core core.cpp plait_core Threads::Threads)
foreach(name c_interface ascend_runtime core)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

plait_test_program(example_in_c ${PROJECT_SOURCE_DIR}/examples/sublayer.c plait::plait)
add_test(NAME example_in_c COMMAND example_in_c)
