//! Which package provides a Python module.

/// `module=package`, or one name for both.
const KNOWN: &str = "Bio=biopython Crypto=pycryptodome OpenSSL=pyopenssl PIL=pillow PyPDF2=pypdf2 aiohttp anndata anthropic \
    astropy attr=attrs boto3 bs4=beautifulsoup4 cairosvg chardet click cryptography cv2=opencv-python-headless dateutil=python-dateutil \
    defusedxml docx=python-docx dotenv=python-dotenv duckdb fitz=pymupdf frontmatter=python-frontmatter geopandas git=gitpython \
    github=pygithub googleapiclient=google-api-python-client h5py httpx imageio jinja2 jsonschema jwt=pyjwt lxml magic=python-magic \
    markdown markitdown matplotlib mcp networkx numpy openai openpyxl pandas pdf2image pdfminer=pdfminer.six pdfplumber \
    pkg_resources=setuptools playwright plotly polars pptx=python-pptx psutil psycopg2=psycopg2-binary pyarrow pydantic pydicom \
    pygments pymupdf pypdf pysam pytesseract pytest pytz qrcode rdkit reportlab requests rich ruamel=ruamel.yaml scanpy scipy seaborn \
    serial=pyserial shapely six skimage=scikit-image sklearn=scikit-learn slugify=python-slugify sqlalchemy statsmodels sympy tabulate \
    tiktoken toml torch tqdm transformers typer umap=umap-learn websocket=websocket-client xarray xlrd xlsxwriter yaml=pyyaml zmq=pyzmq";

/// `None` where it would be a guess.
pub fn package_of(module: &str) -> Option<&'static str> {
    let mut pairs = KNOWN.split_whitespace().map(|entry| entry.split_once('=').unwrap_or((entry, entry)));
    pairs.find(|(each, _)| *each == module).map(|(_, package)| package)
}
