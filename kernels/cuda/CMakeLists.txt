file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu)
add_library(ortgdn_cuda STATIC ${sources})
# A static runtime and no link to the driver: the library must load on a machine without one.
set_target_properties(ortgdn_cuda PROPERTIES
  CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Static CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)

string(REGEX MATCHALL "[^ ,;]+" targets "${ORTGDN_CUDA_ARCHITECTURES}")
foreach(target IN LISTS targets)
  if(NOT target MATCHES "^(([0-9]+)a?)(-ptx)?$" OR CMAKE_MATCH_2 LESS 80)
    message(FATAL_ERROR "ORTGDN_CUDA_ARCHITECTURES: '${target}' is not like 80, 90a or 90-ptx, or is below 80")
  endif()
  set(form sm)
  if(CMAKE_MATCH_3)
    set(form compute)
  endif()
  target_compile_options(ortgdn_cuda PRIVATE
    "-gencode=arch=compute_${CMAKE_MATCH_1},code=${form}_${CMAKE_MATCH_1}")
endforeach()
