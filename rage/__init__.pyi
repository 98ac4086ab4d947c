from .decoding.beam import Beam as Beam
