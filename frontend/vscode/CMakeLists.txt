# Bundles the extension with the dashboard's esbuild. `viceroy install-extension` packs and installs it.
if(NOT TARGET dashboard)
  return()
endif()

set(bundle ${PROJECT_SOURCE_DIR}/python/viceroy/_dap/extension)
if(SKBUILD)
  set(bundle ${CMAKE_CURRENT_BINARY_DIR}/extension)
  install(DIRECTORY ${bundle} DESTINATION viceroy/_dap)
endif()
cmake_path(GET VICEROY_NPM PARENT_PATH npm_folder)

file(GLOB sources CONFIGURE_DEPENDS src/*)
add_custom_command(
  OUTPUT ${bundle}/extension.js
  DEPENDS ${sources} ../dashboard/src/format.ts package.json README.md
  COMMAND ${CMAKE_COMMAND} -E env --modify PATH=path_list_prepend:${npm_folder}
          ${CMAKE_CURRENT_BINARY_DIR}/../dashboard/node_modules/.bin/esbuild src/extension.ts --bundle
          --platform=node --target=es2022 --external:vscode --log-level=warning
          --outfile=${bundle}/extension.js
  COMMAND ${CMAKE_COMMAND} -E copy package.json README.md ${bundle}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
  VERBATIM)
add_custom_target(vscode_extension ALL DEPENDS ${bundle}/extension.js)
add_dependencies(vscode_extension dashboard)
