viceroy_component()
