"""The request handlers. Each module declares its routes in a `RouteTable` named `routes`."""
