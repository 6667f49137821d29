# The one place that joins the runtime's agent to the debugger's services.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(viceroy-agent ${sources})
viceroy_package(viceroy-agent viceroy)
