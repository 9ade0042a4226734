file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu)
add_library(ortgdn_cuda STATIC ${sources})
# A static runtime and no link to the driver: the library must load on a machine without one.
set_target_properties(ortgdn_cuda PROPERTIES
  CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Static CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden)

string(REGEX MATCHALL "[^ ,;]+" targets "${ORTGDN_CUDA_ARCHITECTURES}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources})
foreach(source IN LISTS sources)
  # Unless a source itself tests for an `a` feature, 90a is assembled from the PTX of 90. nvcc then
  # compiles it once for both 90a and 90-ptx.
  file(STRINGS "${source}" features REGEX __CUDA_ARCH_FEAT_)
  foreach(target IN LISTS targets)
    if(NOT target MATCHES "^(([0-9]+)a?)(-ptx)?$" OR CMAKE_MATCH_2 LESS 80)
      message(FATAL_ERROR "ORTGDN_CUDA_ARCHITECTURES: '${target}' is not like 80, 90a or 90-ptx, or is below 80")
    endif()
    set(form sm)
    set(ptx ${CMAKE_MATCH_2})
    if(CMAKE_MATCH_3)
      set(form compute)
    endif()
    if(features OR CMAKE_MATCH_3)
      set(ptx ${CMAKE_MATCH_1})
    endif()
    set_property(SOURCE "${source}" APPEND PROPERTY COMPILE_OPTIONS
      "-gencode=arch=compute_${ptx},code=${form}_${CMAKE_MATCH_1}")
  endforeach()
endforeach()
