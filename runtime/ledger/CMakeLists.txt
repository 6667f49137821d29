viceroy_component(viceroy_os)
# It reads every gradient bucket, and -O2 does not vectorise its loops.
set_source_files_properties(finite.cpp PROPERTIES COMPILE_OPTIONS -O3)
