"""Operations: their signatures and shape rules, and the dispatcher that runs them."""
