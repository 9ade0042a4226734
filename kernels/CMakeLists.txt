cmake_minimum_required(VERSION 3.24)
project(ortgdn LANGUAGES CXX)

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
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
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
file(GLOB sources CONFIGURE_DEPENDS ort/*.cc)
add_library(ortgdn SHARED op_table.h ${sources})
target_include_directories(ortgdn PRIVATE "${PROJECT_BINARY_DIR}")
target_link_libraries(ortgdn PRIVATE ortgdn_cpu ${CMAKE_DL_LIBS})
if(NOT APPLE)
  # ORT closes the library with the last session, but keeps pointers to its op table.
  target_link_options(ortgdn PRIVATE "LINKER:-z,nodelete" "LINKER:--exclude-libs,ALL")
endif()

if(ORTGDN_CUDA STREQUAL "AUTO")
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

install(TARGETS ortgdn LIBRARY DESTINATION ortgdn)
