"""`make vendors`: compiles vkattn's pipelines with Mesa's compilers, for GPUs that are not there."""
