cmake_minimum_required(VERSION 3.22)

file(STRINGS include/plait/plait.h version_line REGEX "define PLAIT_VERSION ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(plait VERSION ${version} LANGUAGES C CXX)

option(PLAIT_TESTS "Build the C and C++ tests" ${PROJECT_IS_TOP_LEVEL})
option(PLAIT_PYTHON "Build the Python extension" OFF)
option(PLAIT_AVX512 "Build the AVX-512 kernels" ON)
option(PLAIT_AMX "Build the AMX kernels" ON)
option(PLAIT_WERROR "Treat warnings as errors" OFF)
option(PLAIT_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "Plait builds on Linux only, and this is ${CMAKE_SYSTEM_NAME}")
endif()

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(GNUInstallDirs)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

if(PLAIT_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1)
  add_compile_definitions(PLAIT_SANITIZE)
  add_link_options(-fsanitize=address,undefined)
endif()

# Python loads one C++ runtime for all its extensions: that of whichever comes first. So the package
# has a private copy, and like PyPI's wheels an RPATH, which unlike a RUNPATH leaves the
# interpreter's own folders in the search. Otherwise conda's torch would get the system's older one.
if(PLAIT_PYTHON)
  include(CheckLinkerFlag)
  check_linker_flag(CXX -static-libstdc++ PLAIT_HAS_STATIC_RUNTIME)
  set(plait_package_link_options LINKER:--disable-new-dtags,--exclude-libs,ALL
                                 $<$<BOOL:${PLAIT_HAS_STATIC_RUNTIME}>:-static-libstdc++>)
endif()

include(cmake/cuda.cmake)

# Gives a target of ours the project's include paths and flags.
function(plait_configure target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include
                                               ${PROJECT_SOURCE_DIR}/src/library
                                               ${PROJECT_SOURCE_DIR}/src/tools)
  # A compiler that fused multiplies and adds on its own would round differently from loop to loop.
  set(flags -ffp-contract=off -fno-fast-math -fno-math-errno -Wall -Wextra
            $<$<NOT:$<OR:$<BOOL:${CMAKE_BUILD_TYPE}>,$<BOOL:${CMAKE_CONFIGURATION_TYPES}>>>:-O2>
            $<$<BOOL:${PLAIT_WERROR}>:-Werror>)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:C,CXX>:${flags}>")
  # The standard headers take longer to compile than most of our files do.
  if(NOT DEFINED CMAKE_UNITY_BUILD)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 20)
  endif()
endfunction()

add_subdirectory(src)
if(PLAIT_PYTHON)
  add_subdirectory(python/bindings)
endif()
if(PLAIT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  if(NOT CMAKE_CROSSCOMPILING AND NOT PLAIT_SANITIZE)
    add_subdirectory(tests/cuda)
  endif()
endif()
include(cmake/install.cmake)
