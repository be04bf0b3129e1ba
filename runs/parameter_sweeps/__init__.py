"""Many runs from one spec. Always named in full: a bare *sweep* is one of beat's periodic tasks."""
