cmake_minimum_required(VERSION 3.24)

# On Windows only clang will do. Microsoft's compiler has no vector extensions, and GCC does not
# align the stack for AVX there.
if(CMAKE_GENERATOR MATCHES "^Visual Studio")
  if(NOT CMAKE_GENERATOR_TOOLSET)
    set(CMAKE_GENERATOR_TOOLSET ClangCL)
  endif()
elseif(CMAKE_HOST_WIN32 AND NOT DEFINED ENV{CXX})
  find_program(CMAKE_CXX_COMPILER NAMES clang-cl clang++ PATHS "$ENV{ProgramFiles}/LLVM/bin")
endif()
project(ortgdn LANGUAGES CXX)
if(WIN32 AND NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  message(FATAL_ERROR "On Windows ortgdn needs clang, not ${CMAKE_CXX_COMPILER_ID}: "
    "add 'C++ Clang tools for Windows' in the Visual Studio Installer")
endif()

# Each setting is also read from the environment variable of its name.
macro(setting name default help)
  if(DEFINED ENV{${name}})
    set(${name} "$ENV{${name}}" CACHE STRING "${help}")
  else()
    set(${name} "${default}" CACHE STRING "${help}")
  endif()
endmacro()
setting(ORTGDN_CUDA AUTO "Build the CUDA kernels: ON, OFF, or AUTO for when nvcc 12.6+ is found")
setting(ORTGDN_CUDA_ARCHITECTURES "80 90a 90-ptx" "GPU targets; N-ptx also serves later GPUs")

get_filename_component(root "${PROJECT_SOURCE_DIR}" DIRECTORY)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(MSVC) # clang-cl, whose -Wall means every warning
  add_compile_options(/W4)
else()
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
endif()
if(WIN32)
  # The library travels in models' folders, so it brings its own C++ runtime.
  set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)
  add_link_options($<$<BOOL:${MINGW}>:-static>)
  add_compile_definitions(_WIN32_WINNT=0x0A00 _CRT_SECURE_NO_WARNINGS)
endif()
include_directories("${PROJECT_SOURCE_DIR}")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
file(GLOB schema_files CONFIGURE_DEPENDS "${root}/schemas/*.toml")
add_custom_command(
  OUTPUT op_table.h
  COMMAND Python::Interpreter -B -m schemas.cpp_table "${PROJECT_BINARY_DIR}/op_table.h"
  WORKING_DIRECTORY "${root}"
  DEPENDS ${schema_files} "${root}/schemas/cpp_table.py" "${root}/schemas/__init__.py"
    "${root}/schemas/step.py")

add_subdirectory(cpu)
file(GLOB sources CONFIGURE_DEPENDS ort/*.cc quantize/*.cc)
add_library(ortgdn SHARED op_table.h ${sources})
target_include_directories(ortgdn PRIVATE "${PROJECT_BINARY_DIR}")
target_link_libraries(ortgdn PRIVATE ortgdn_cpu ${CMAKE_DL_LIBS})
set_target_properties(ortgdn PROPERTIES PREFIX lib) # one name on every system, but for its ending
if(NOT APPLE AND NOT WIN32)
  # ORT closes the library with the last session, but keeps pointers to its op table.
  target_link_options(ortgdn PRIVATE "LINKER:-z,nodelete" "LINKER:--exclude-libs,ALL")
endif()

if(WIN32 OR APPLE)
  if(ORTGDN_CUDA AND NOT ORTGDN_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "ortgdn has CUDA kernels only on Linux: unset ORTGDN_CUDA")
  endif()
  set(ORTGDN_CUDA OFF)
elseif(ORTGDN_CUDA STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(ORTGDN_CUDA OFF)
  if(CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.6)
      set(ORTGDN_CUDA ON)
    endif()
  endif()
endif()
if(ORTGDN_CUDA)
  enable_language(CUDA)
  add_subdirectory(cuda)
  target_link_libraries(ortgdn PRIVATE ortgdn_cuda)
  target_compile_definitions(ortgdn PRIVATE ORTGDN_CUDA="${ORTGDN_CUDA_ARCHITECTURES}")
  message(STATUS "ortgdn: building CPU kernels and CUDA kernels (${ORTGDN_CUDA_ARCHITECTURES})")
else()
  message(STATUS "ortgdn: building CPU kernels only (no nvcc 12.6 or newer, or ORTGDN_CUDA=OFF)")
endif()

if(WIN32)
  install(TARGETS ortgdn RUNTIME DESTINATION ortgdn)
else()
  install(TARGETS ortgdn LIBRARY DESTINATION ortgdn)
endif()
