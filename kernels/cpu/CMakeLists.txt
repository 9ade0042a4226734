add_library(ortgdn_cpu STATIC
  channel_conv.cc commit.cc conv.cc delta.cc dispatch.cc gates.cc head_states.cc mixer.cc norm.cc
  parallel.cc recurrence.cc)

# simd/ is compiled once for each instruction set, into a namespace of that name.
function(add_path name)
  add_library(ortgdn_cpu_${name} OBJECT simd/primitives.cc)
  target_compile_definitions(ortgdn_cpu_${name} PRIVATE ORTGDN_PATH=${name})
  target_compile_options(ortgdn_cpu_${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_sources(ortgdn_cpu PRIVATE $<TARGET_OBJECTS:ortgdn_cpu_${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_path(neon)
else()
  add_path(baseline)
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64)$")
  add_path(avx2 -mavx2 -mfma -mf16c)
  add_path(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()
