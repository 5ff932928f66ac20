"""Step 4: what a consumer keeps in PostgreSQL. All of a running consumer's SQL is here."""
