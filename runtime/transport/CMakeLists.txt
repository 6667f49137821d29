find_package(cppzmq REQUIRED)
viceroy_component(viceroy_wire)
target_link_libraries(viceroy_transport PRIVATE cppzmq)
