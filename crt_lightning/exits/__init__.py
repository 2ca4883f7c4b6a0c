"""What `methods/crt_exits` is made of: thoughts, their exits, the loss on stopping, and the guard's replay."""
