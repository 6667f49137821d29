viceroy_component(viceroy_transport viceroy_logs Threads::Threads)
