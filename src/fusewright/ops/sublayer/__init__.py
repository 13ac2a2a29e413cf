"""The halves of a pre-norm transformer layer, each as one autograd node. They serve `patch`, and are not public."""
