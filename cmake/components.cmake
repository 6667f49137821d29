# Adds each folder of `layer` that has a CMakeLists.txt.
function(viceroy_add_components layer)
  file(GLOB lists CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${layer}/*/CMakeLists.txt)
  foreach(list IN LISTS lists)
    cmake_path(GET list PARENT_PATH folder)
    add_subdirectory(${folder})
  endforeach()
endfunction()

# Makes the current folder the library viceroy_<folder>, linked to the arguments. Only the folder's
# own layer is on its include path, so the runtime cannot include the debugger.
function(viceroy_component)
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME name)
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR PARENT_PATH layer)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
  add_library(viceroy_${name} STATIC ${sources})
  target_include_directories(viceroy_${name} PUBLIC ${layer})
  target_link_libraries(viceroy_${name} PUBLIC ${ARGN})
  set_property(GLOBAL APPEND PROPERTY VICEROY_COMPONENTS viceroy_${name})
endfunction()

# Puts a module or program in `folder` of the Python package: the wheel's, or the checkout's.
function(viceroy_package target folder)
  if(SKBUILD)
    install(TARGETS ${target} DESTINATION ${folder})
  elseif(NOT VICEROY_SANITIZE)
    set(place ${PROJECT_SOURCE_DIR}/python/${folder})
    set_target_properties(${target} PROPERTIES
                          LIBRARY_OUTPUT_DIRECTORY ${place} RUNTIME_OUTPUT_DIRECTORY ${place})
  endif()
endfunction()
