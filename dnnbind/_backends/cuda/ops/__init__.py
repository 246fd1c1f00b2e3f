"""Each operation's lowering to launches, beside its kernels."""
