viceroy_component(viceroy_shape nlohmann_json::nlohmann_json Threads::Threads)
