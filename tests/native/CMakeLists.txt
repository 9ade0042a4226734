cmake_minimum_required(VERSION 3.24)
project(ortgdn_native_test LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
add_compile_options(-Wall -Wextra -Werror)
get_filename_component(kernels "${PROJECT_SOURCE_DIR}/../../kernels" ABSOLUTE)
include_directories("${kernels}")
add_subdirectory("${kernels}/cpu" cpu)

find_package(Threads REQUIRED)
add_executable(cpu_test cpu_test.cc)
target_link_libraries(cpu_test PRIVATE ortgdn_cpu Threads::Threads)
