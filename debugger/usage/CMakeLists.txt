viceroy_component(${CMAKE_DL_LIBS})
