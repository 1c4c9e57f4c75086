"""What a gateway and a worker exchange over their link."""
