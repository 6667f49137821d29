viceroy_component(viceroy_session viceroy_os nlohmann_json::nlohmann_json Threads::Threads)
# It runs at the pace of a person, and JSON compiles much faster so.
target_compile_options(viceroy_dap PRIVATE -O1)
