"""The schemas of stored plans, profiles and stages, and the migrations of earlier files."""
