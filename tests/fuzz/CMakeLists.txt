# Each NAME_fuzz.cpp is a libFuzzer program in a build with Clang and -fsanitize=fuzzer-no-link.
# Elsewhere it is only compiled, for the linters. A test is a short run from a fixed seed.
get_property(components GLOBAL PROPERTY VICEROY_COMPONENTS)
file(GLOB sources CONFIGURE_DEPENDS *_fuzz.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  if(VICEROY_SANITIZE MATCHES fuzzer)
    add_executable(${name} EXCLUDE_FROM_ALL ${source})
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
    add_dependencies(tests ${name})
    add_test(NAME ${name} COMMAND ${name} -seed=1 -runs=100000 -max_total_time=10 -len_control=0
                                  -max_len=512)
  else()
    add_library(${name} OBJECT EXCLUDE_FROM_ALL ${source})
  endif()
  target_link_libraries(${name} PRIVATE ${components})
endforeach()
