// What the overview and a sample's page share.
const byId = id => document.getElementById(id);

// The address of a file beside a page. JupyterLab serves it only with the query that it gave the page's own address.
const beside = path => path + new URL(document.baseURI).search;
