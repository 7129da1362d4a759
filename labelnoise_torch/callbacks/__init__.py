"""Lightning monitors and the TensorBoard dashboard."""
