from jaxattn.backends._xla import XlaBackend
class MosaicBackend(XlaBackend):
    def supports(self, problem): return "the kernel is not written"
