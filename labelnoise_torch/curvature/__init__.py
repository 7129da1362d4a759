"""The trace and the spectrum of the Hessian."""
