find_library(DW_LIBRARY dw REQUIRED)
find_library(ELF_LIBRARY elf REQUIRED)
find_path(DW_INCLUDE_DIR elfutils/libdwfl.h REQUIRED)
viceroy_component(viceroy_os viceroy_shape nlohmann_json::nlohmann_json)
# CPython's headers give the layout of its structures. Nothing links to it.
target_include_directories(viceroy_stacks SYSTEM PRIVATE ${Python_INCLUDE_DIRS} ${DW_INCLUDE_DIR})
target_link_libraries(viceroy_stacks PRIVATE ${DW_LIBRARY} ${ELF_LIBRARY})
