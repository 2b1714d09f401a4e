"""Running the mathematics on real data: shapes, compiled code, threads and processes.

A *chunk* is a `Batch` sized for the processor's cache, and a *stack* is several chunks of one shape.

    layout, costs, windows    choose the shapes
    chunks, stacks            lay the samples out in them
    executor                  runs a job on every stack, and falls back from fast forms to exact ones
    passes, queries           the two jobs: an E-step, and results for new samples
    kernels, compiler         compile
    cache, executables        bound what is kept
    disk, saved               keep compiled code between processes
    keys, provenance          tell when that code still holds
    threads, groups           spread work over cores
    corpus, processes         spread a fit over batches and processes
    carried                   Q between E-steps, for checkpoints
"""
