find_library(ZSTD_LIBRARY zstd REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)
viceroy_component(viceroy_os nlohmann_json::nlohmann_json ${ZSTD_LIBRARY} ${XXHASH_LIBRARY}
                  ${CMAKE_DL_LIBS})
