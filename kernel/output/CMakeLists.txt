viceroy_component(viceroy_os Threads::Threads)
