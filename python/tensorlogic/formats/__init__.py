"""The schemas of stored plans and profiles, and the migrations of earlier files."""
