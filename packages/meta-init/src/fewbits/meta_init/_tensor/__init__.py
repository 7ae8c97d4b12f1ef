"""DeferredTensor, which makes a recorded value behave like a tensor."""
