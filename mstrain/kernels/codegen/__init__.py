"""Writing LLVM text from Python, and compiling it."""
