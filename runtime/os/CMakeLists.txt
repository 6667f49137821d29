viceroy_component(Threads::Threads)
