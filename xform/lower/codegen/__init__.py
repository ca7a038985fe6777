"""Operations on tiles to the statements that each thread runs."""
