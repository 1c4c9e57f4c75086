"""What a sandbox inherits from the owner's account, and the credentials that it leaves out."""
