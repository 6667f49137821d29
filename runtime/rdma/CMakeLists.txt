# libibverbs and the CUDA driver are loaded at run time, so only their headers are needed here.
find_path(VERBS_HEADERS infiniband/verbs.h REQUIRED)
find_path(CUDA_HEADERS cuda.h REQUIRED HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include
          PATHS ${VICEROY_PREFIX}/targets/x86_64-linux ${VICEROY_PREFIX}/targets/sbsa-linux)
find_library(SODIUM sodium REQUIRED)
viceroy_component(viceroy_os)
target_include_directories(viceroy_rdma SYSTEM PRIVATE ${VERBS_HEADERS} ${CUDA_HEADERS})
target_link_libraries(viceroy_rdma PRIVATE ${SODIUM} ${CMAKE_DL_LIBS})
