from dstackd.core.api.routes import Routes

routes = Routes()
